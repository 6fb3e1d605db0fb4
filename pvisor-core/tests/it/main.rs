//! Each promise is tried both ways: the forbidden action fails, and the same action works when it is allowed.

mod commands;
mod fixture;
