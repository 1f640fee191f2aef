//! Seeded data that shows a wrong, missing or misplaced byte.
//!
//! Blocks are copied from and compared with one random table, so a gigabyte is quick even in an
//! unoptimised build.

use std::sync::LazyLock;

/// Prime, so that blocks never line up with stripes.
const BLOCK: usize = 65_521;

static TABLE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut table = vec![0; 2 * BLOCK];
    fastrand::Rng::with_seed(0).fill(&mut table);
    table
});

fn blocks(seed: u64) -> impl Iterator<Item = &'static [u8]> {
    let mut random = fastrand::Rng::with_seed(seed);
    std::iter::repeat_with(move || &TABLE[random.usize(..BLOCK)..])
}

/// Fills `bytes` with the start of the stream of `seed`.
pub fn fill(bytes: &mut [u8], seed: u64) {
    for (chunk, block) in bytes.chunks_mut(BLOCK).zip(blocks(seed)) {
        chunk.copy_from_slice(&block[..chunk.len()]);
    }
}

/// Asserts that `bytes` are what [`fill`] gives for `seed`.
#[track_caller]
pub fn check(bytes: &[u8], seed: u64) {
    for (index, (chunk, block)) in bytes.chunks(BLOCK).zip(blocks(seed)).enumerate() {
        if !block.starts_with(chunk) {
            let right = chunk
                .iter()
                .zip(block)
                .take_while(|(got, want)| got == want)
                .count();
            let (at, size) = (index * BLOCK + right, bytes.len());
            let (got, want) = (chunk[right], block[right]);
            panic!("byte {at} of {size} is {got:#04x}, not {want:#04x} (seed {seed})");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[should_panic(expected = "byte 150000 of 200000")]
    fn names_a_wrong_byte() {
        let mut bytes = vec![0; 200_000];
        fill(&mut bytes, 1);
        check(&bytes, 1);
        bytes[150_000] ^= 1;
        check(&bytes, 1);
    }

    #[test]
    #[should_panic(expected = "seed 2")]
    fn tells_seeds_apart() {
        let mut bytes = [0; 8];
        fill(&mut bytes, 1);
        check(&bytes, 2);
    }
}
