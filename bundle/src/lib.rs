//! The Run Bundle: shared records, a hash-chained journal and content-addressed blobs.
