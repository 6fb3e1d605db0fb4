//! A model gateway for pVisor that holds the key and records every exchange.
