# A catalogue of mock lenses, with the whole truth.
#
#   simlens mock n=1000
#   simlens mock n=1000 log_m_hm=8 multipoles=0.01 instrument=euclid_vis
#   simlens mock n=100000 subhaloes=training split=train population.model=wide
#
#   subhaloes=none|training|population           instrument=hst_acs|euclid_vis|FILE.yaml
#   log_m_hm=null   null is CDM                  multipoles=0|0.01|0.03
#   f_sub=0.01      mass fraction in subhaloes   lens_light=subtracted|present|none
#   sources=FILE    from `simlens sources`       size=128
#   reference_instrument=hst_acs   sources get their S/N in this one, and keep their magnitudes in `instrument`
defaults: [base, _self_]
