//! Files that are generated from a table, and checked in.

use std::{env, fs};

use crate::repository;

/// Checks that this file of the checkout holds `generated`. With `BLESS` set, it writes it first.
#[track_caller]
pub fn assert_current(file: &str, generated: &str) {
    let path = repository().join(file);
    if env::var_os("BLESS").is_some() {
        fs::write(&path, generated).expect(file);
    }
    assert!(
        fs::read_to_string(&path).expect(file) == generated,
        "{file} has drifted from its table: run this test with BLESS=1"
    );
}
