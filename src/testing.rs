//! What the unit tests share.

use proptest::test_runner::{Config, RngSeed};

/// The same cases on every run. PROPTEST_CASES asks for more, which is how the readers are fuzzed.
pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(2027), failure_persistence: None, ..Config::default() }
}

/// For properties whose every case reads a whole recording.
pub fn seeded_and_slow() -> Config {
    Config { cases: seeded().cases / 8, ..seeded() }
}
