//! A spell checker that keeps under two bytes for each word of its dictionary.
//!
//! A word that it flags is certainly not in the dictionary; one typo in a thousand slips through.
//!
//! `cargo run --example spell_checker -- /usr/share/dict/words "Teh quick brown fox"`

use std::error::Error;

use siftdb::sketch::BloomFilter;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (dictionary, text) = match &arguments[..] {
        [] => ("the quick brown fox jumps".into(), "Teh quick brown fox jmups".into()),
        [_] => return Err("usage: spell_checker [WORD_LIST TEXT...]".into()),
        [path, text @ ..] => (std::fs::read_to_string(path)?, text.join(" ")),
    };

    let count = words(&dictionary).count() as u64;
    let mut known = BloomFilter::with_rate(count, 0.001)?;
    for word in words(&dictionary) {
        known.insert(word.to_lowercase());
    }
    println!("{count} words in {} bytes", known.shape().bits().div_ceil(8));

    for word in words(&text).filter(|word| !known.contains(word.to_lowercase())) {
        println!("not a word: {word}");
    }
    Ok(())
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    let pieces = text.split(|c: char| !c.is_alphabetic() && c != '\'');
    pieces.map(|piece| piece.trim_matches('\'')).filter(|word| !word.is_empty())
}
