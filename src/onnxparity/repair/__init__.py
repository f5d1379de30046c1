"""Edits that fix a candidate: the reference's nodes spliced back, or a few regions kept in float32."""
