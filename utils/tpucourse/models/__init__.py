"""The models that the lessons study, and their recorded profiles."""
