"""One file per outside library. None of them imports its library before the user has."""
