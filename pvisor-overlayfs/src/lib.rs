//! A staged workspace for pVisor: review, apply or drop what an agent changed.
