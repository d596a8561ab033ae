"""Small utilities that depend on no other package of rlmech."""
