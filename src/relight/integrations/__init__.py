"""What relight must know of outside libraries. No file imports one before the user has."""
