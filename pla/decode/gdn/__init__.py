"""The original PLA's GDN decode for other layouts than that of `pla.decode`."""
