"""A recurrence over packed rows: its plan, and the gated delta rule."""
