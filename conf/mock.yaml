# A catalogue of mock lenses, with the whole truth.
#
#   simlens mock n=1000
#   simlens mock n=1000 log_m_hm=8 multipoles=0.01 instrument=euclid_vis
#   simlens mock n=1000 conditions=real troubles.cosmic_rays=0
#   simlens mock n=100000 subhaloes=training split=train population.model=wide
#
#   dark_matter=standard           with field haloes; or paper, for O'Riordan's subhaloes alone; or sidm
#   log_m_hm=null                  the half-mode mass, as log10 of solar masses; null is cold dark matter
#   f_sub=0.01                     the share of a lens's mass that is in subhaloes
#   subhaloes=population           or training, for a few heavy ones in half the images; or none
#   conditions=ideal               or real, for the troubles of real lenses: discs, twists, knots, neighbours, a
#                                  wrong PSF, drizzled noise and cosmic rays. Each is a key under troubles.
#   multipoles=0                   how far lenses depart from an ellipse, such as 0.01 or 0.03
#   instrument=hst_acs             or euclid_vis, roman_wfi, hst_wfc3_uvis, hst_wfc3_ir, jwst_f115w (f150w,
#                                  f277w, f444w), or your own FILE.yaml
#   reference_instrument=NAME      sources get their S/N in this one, and keep their magnitudes in `instrument`
#   size=128                       pixels on a side
#   lens_light=subtracted          only the lens galaxy's noise stays; or present, or none
#   sources=FILE                   your own galaxies, from `simlens sources`
defaults: [base, dark_matter: standard, conditions: ideal, _self_]
