//! Each promise is tried both ways: the forbidden action fails, and the same action works when it is allowed.

mod commands;
mod files;
mod fixture;
mod isolation;
mod landlocked;
mod lifecycle;
mod limits;
mod programs;
