//! The recorder through its public interface. The root package tests it across processes.

mod damage;
mod samples;
mod script;
mod sink;
mod tables;
