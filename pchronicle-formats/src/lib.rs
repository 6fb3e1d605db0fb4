//! Readers and writers of agent trajectory formats for pChronicle.
