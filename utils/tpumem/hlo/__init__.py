"""An HloProto, or its text, to the ops and buffers of a Profile."""
