"""What steps hold, and the one policy that decides what stays."""
