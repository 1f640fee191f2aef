//! The recorder through its public interface. The root package tests it across processes.

mod damage;
mod detours;
mod samples;
mod script;
mod sink;
mod tables;
