"""Compile many programs: versions of one step, or one step at many sizes."""
