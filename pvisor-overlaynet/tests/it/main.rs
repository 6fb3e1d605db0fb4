//! Every server here is started by its test, on loopback.

mod boundary;
mod clients;
mod control;
mod governed;
mod limits;
mod names;
mod policy;
mod properties;
mod relay;
mod suggestion;
mod support;
mod upstream;
