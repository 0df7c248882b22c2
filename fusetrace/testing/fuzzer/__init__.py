"""Random programs: how they are made, run, recorded and cut down."""
