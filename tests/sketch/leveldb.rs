//! LevelDB's hash and filter, against test vectors from LevelDB itself.

use siftdb::sketch::LevelDbFilter;

fn decode_hex(hex: &str) -> Vec<u8> {
    hex::decode(hex).expect("valid hex")
}

#[test]
fn the_hash_matches_leveldb_on_every_tail_length() {
    for (input, hash) in [
        ("", 0xbc9f_1d34),
        ("62", 0xef13_45c4),
        ("80", 0x365e_e853),
        ("c397", 0x5b66_3814),
        ("e299a5", 0x323c_078f),
        ("ffffff", 0x3755_9553),
        ("e180b932", 0xed21_633a),
        ("68656c6c6f", 0xf795_964e),
        ("61626364fe", 0xfa3a_e9fd),
    ] {
        assert_eq!(LevelDbFilter::hash(decode_hex(input)), hash, "{input}");
    }
}

#[test]
fn filters_match_leveldb_bit_for_bit() -> siftdb::Result<()> {
    let split_words = |text: &str| text.split(' ').map(Vec::from).collect::<Vec<_>>();
    for (keys, bits_per_key, expected) in [
        (split_words("hello world"), 10, "114000414410401006"),
        (split_words(""), 10, "080004000200118006"),
        (["c397", "e299a5", "80"].map(decode_hex).into(), 10, "848818002122024406"),
        (split_words("k0 k1 k2 k3 k4 k5 k6"), 10, "c0e11425531a0b937406"),
        (split_words("a a a a a a a"), 10, "40080000000021801006"),
        (split_words("a"), 1, "000000000000010001"),
        (split_words("a b c"), 50, "038eb397517cf18003086f144bf8c151463dfc1e"),
        (vec![], 13, "000000000000000008"),
    ] {
        let mut filter = LevelDbFilter::with_bits_per_item(keys.len() as u64, bits_per_key)?;
        keys.iter().for_each(|key| filter.insert(key));
        assert_eq!(hex::encode(filter.to_leveldb_bytes()), expected);
        assert!(keys.iter().all(|key| filter.contains(key)));
    }
    Ok(())
}
