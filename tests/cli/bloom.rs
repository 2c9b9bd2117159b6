use crate::Shell;

#[test]
fn any_two_of_items_bits_and_rate_give_the_third() {
    let shell = Shell::new();
    let sized = shell.json("bloom --items 100,000,000 --rate 1%");
    assert_eq!((sized["bytes"].as_u64(), sized["hashes"].as_u64()), (Some(119_911_934), Some(7)));
    assert_eq!(shell.json("bloom --items 800 --rate 0.01 --hashes 3")["bits"], 9892);
    assert_eq!(shell.json("bloom --bits 9892 --rate 0.01 --hashes 3")["items"], 800);
    assert_eq!(shell.json("bloom --items 1e6 --bits 1e7")["hashes"], 7);
}

#[test]
fn measuring_sets_the_real_rate_beside_the_formula() {
    let shown = Shell::new().ok("bloom --items 1000000 --bits 10000000 --hashes 7 --measure");
    for part in ["1.25 MB", "0.819% by the formula, 0.8", "false negatives  0\n", "HashSet"] {
        assert!(shown.contains(part), "{part} is not in {shown}");
    }
}

#[test]
fn impossible_questions_are_refused() {
    let shell = Shell::new();
    shell.fails("bloom --items 5", "exactly two");
    shell.fails("bloom --items 5 --bits 50 --rate 0.1", "exactly two");
    shell.fails("bloom --items 5 --rate 1", "between 0 and 1");
    shell.fails("bloom --items 1,5 --rate 1%", "thousands");
    shell.fails("bloom --items 5 --bits 50 --hashes 0", "1 to 64 hashes");
    shell.fails("bloom --items 1e14 --rate 1%", "2^40");
    shell.fails("bloom --items 1e10 --rate 1% --measure", "up to a billion");
}
