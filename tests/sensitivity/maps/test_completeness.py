import numpy as np
from scipy.special import expit

from sensitivity.maps.completeness import LOG_MASSES, Completeness


def test_the_completeness_agrees_with_importance_sampling():
    random, place = np.random.default_rng(0), np.array([0, 0.1, 0.3j])
    model = Completeness(np.outer(LOG_MASSES - 10, [1, 1.2, 0.8]), place)
    weights = model.mean + random.standard_normal((200_000, len(model.mean))) @ model.root
    step, pixel = random.integers(24, 36, 20), random.integers(3, size=20)
    found = random.random(20) < expit(8 * (LOG_MASSES[step] - 10))
    for half in (slice(10), slice(10, 20)):
        model.update(step[half], pixel[half], found[half])
    logits = weights @ model.design.T
    likelihood = expit(np.where(found, logits, -logits)).prod(1)
    np.testing.assert_allclose(model.design @ model.mean, np.average(logits, 0, likelihood), atol=0.06)
    spread = np.linalg.norm(model.design @ model.root.T, axis=1)
    np.testing.assert_allclose(spread, np.cov(logits.T, aweights=likelihood).diagonal() ** 0.5, rtol=0.06)


def test_a_map_lies_where_the_chance_crosses_a_half():
    limits = np.array([8.03, 9.47, 10.96, 6.5, 11.2])
    model = Completeness(LOG_MASSES[:, None] - limits, np.linspace(0, 1, 5) + 0j)
    model.mean, model.root = 5 * np.eye(len(model.mean))[0], 0 * model.root
    for drawn in model.draw(2, np.random.default_rng(0)):
        np.testing.assert_allclose(drawn, [8.03, 9.47, 10.96, 7, np.inf], atol=1e-5)
