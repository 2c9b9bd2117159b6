//! The phases that check their results against a `Model`, as methods of `Suite`.

mod command;
mod compression;
mod crash;
mod fills;
mod interfaces;
mod large_values;
mod reads;
mod updates;

pub use crash::fill_and_crash;
