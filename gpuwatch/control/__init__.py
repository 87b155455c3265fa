"""The one door for side effects: playbook, then guards, then ledger, and only then an actuator."""
