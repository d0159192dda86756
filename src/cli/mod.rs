//! Turns arguments and configuration into valid types, and wires the router together.
