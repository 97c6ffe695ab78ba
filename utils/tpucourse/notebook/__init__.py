"""What a lesson calls: setup, checks, explorers and XProf."""
