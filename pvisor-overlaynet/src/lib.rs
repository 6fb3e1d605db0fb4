//! An enforced egress policy for pVisor that works for every client.
