import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from detector.fit.delaunay import Mesh


@given(seed=st.integers(0, 99), nodes=st.integers(10, 80), slope=st.tuples(st.floats(-3, 3), st.floats(-3, 3)))
def test_a_mesh_holds_any_plane_exactly(seed, nodes, slope):
    random = np.random.default_rng(seed)
    mesh = Mesh.under(random.normal(size=(900, 2)), np.ones(900), random.exponential(size=900), nodes)
    rays = mesh.locate(points := random.normal(0, 0.3, (50, 1, 2)))
    inner = rays.weight.all((1, 2))
    seen = rays.lensing() @ (1 + mesh.triangles.points[: mesh.nodes] @ slope)
    assert inner.any()
    np.testing.assert_allclose(seen[inner], 1 + points[inner, 0] @ slope, atol=1e-9)
