"""What could have been detected? Maps, expected counts, population trials and the excess."""
