//! Every server here is started by its test, on loopback.

mod boundary;
mod clients;
mod governed;
mod limits;
mod names;
mod policy;
mod properties;
mod relay;
mod support;
mod upstream;
