"""What an agent's rules implement, and what they are given."""
