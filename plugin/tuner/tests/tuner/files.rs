//! Reading and writing tuner files.

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use weft_tuner::{
    Algorithm, Choice, Collective, Condition, Conditions, Pair, Protocol, Rule, Shape, TunerFile,
};

const VERSION_1: &str = include_str!("samples/version-1.tuner");
const CSV: &str = include_str!("samples/example.csv");

#[track_caller]
fn parse(text: &str) -> TunerFile {
    TunerFile::parse(text.as_bytes()).unwrap_or_else(|bad| panic!("{bad} in:\n{text}"))
}

fn lines(file: &TunerFile) -> Vec<String> {
    let words = |rule: &Rule| rule.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
    file.rules.iter().map(words).collect()
}

#[test]
fn a_file_of_version_1_is_read_and_written_alike() {
    let file = parse(VERSION_1);
    let pair = Pair { algorithm: Algorithm::Tree, protocol: Protocol::Ll128 };
    let choice = Choice { pair, channels: Some(8), chunk: Some(128 << 10) };
    let shape = Shape { nodes: 4, ranks: 32 };
    assert_eq!(file.rules[0], Rule::new(Collective::AllReduce, shape, 1 << 20..=16 << 20, choice));
    assert_eq!(
        lines(&file)[1..],
        [
            "allgather 4 4 64KiB 1536KiB pat simple",
            "reducescatter any any 0 any ring ll pipelined=2 registered=1"
        ]
    );
    assert_eq!(
        file.conditions.to_string(),
        "instance p5.48xlarge\nprovider efa\nrails 4\nnccl 2.32\nbuffsize 8MiB\n"
    );
    assert_eq!(parse(&file.to_string()), file);
}

#[test]
fn edits_that_mean_the_same_give_the_same_file() {
    for (from, to) in [
        ("\n", "\r\n"),
        ("\n", "\r"),
        ("  ", "\t"),
        ("  ", "\u{a0}"),
        ("# From", "\u{feff}# From"),
        ("allreduce ", "All_Reduce "),
        ("1MiB", "1m"),
        ("8MiB", "0x800000"),
        ("2.32\n", "2.32.6\n"),
        ("any", "-1"),
        ("p5.48xlarge", "P5.48XLARGE"),
    ] {
        assert_eq!(parse(&VERSION_1.replace(from, to)), parse(VERSION_1), "{to:?}");
    }
    assert_eq!(parse(&VERSION_1.repeat(2)).rules.len(), 6, "files may be joined");
}

#[test]
fn nvidias_csv_is_read_with_or_without_its_last_columns() {
    let expected = [
        "allreduce 4 32 0 64KiB tree ll channels=2",
        "allreduce any any 65537 4294967295 nvls_tree simple pipelined=1 registered=0",
        "allgather 16 16 1MiB 16MiB pat simple channels=4 registered=1",
    ];
    assert_eq!(lines(&parse(CSV)), expected);
    let short = "# collective_type,min_bytes\n\nreduce, 0, 1.84467E+19, Ring, LL128, -1, 2, -1 # a note, too\n";
    let rule = &parse(short).rules[0];
    assert_eq!((rule.nodes, rule.ranks, rule.pipelined), (Some(2), None, None));
    assert!(rule.bytes.contains(&(1 << 63)));
    let with_chunk = CSV.replace("regBuff", "regBuff,chunk").replace("32,-1,-1", "32,-1,-1,8192");
    assert_eq!(parse(&with_chunk).rules[0].choice.chunk, Some(8192));
}

#[test]
fn the_csv_is_read_as_spreadsheets_save_it() {
    let rows = || CSV.lines().map(|line| line.split(',').collect::<Vec<_>>());
    let saved = |cell: &dyn Fn(&str) -> String, separator: &str, end: &str| -> String {
        rows()
            .map(|row| row.into_iter().map(cell).collect::<Vec<_>>().join(separator) + end)
            .collect()
    };
    let numbers = |format: fn(&str) -> String| {
        move |it: &str| if it.parse::<i64>().is_ok() { format(it) } else { it.into() }
    };
    let wide = CSV.replace(',', "\t").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    assert_eq!(TunerFile::parse(&[&[0xff, 0xfe], &wide[..]].concat()), Ok(parse(CSV)));
    for text in [
        format!("\u{feff}{}", CSV.replace('\n', "\r\n")),
        format!("sep=;\n{}", CSV.replace(',', ";")),
        format!("Rules for our cluster,,\n,,\n\"# a, b\",,\n{CSV},,,,\n"),
        CSV.split_once('\n').unwrap().1.replace('\n', ",,\n"),
        CSV.replace("min_bytes", "Min Bytes").replace('\n', ",note\n"),
        CSV.replace("65536", "\"65,536\"")
            .replace("1048576", "1.048.576")
            .replace("16777216", "16\u{a0}777\u{a0}216"),
        CSV.replace("-1", "\u{2212}1"),
        CSV.replace("numPipeOps,regBuff", "pipelined,registered"),
        CSV.replace('\n', ",7\n").replacen(",7", ",run", 1),
        format!("Tree rules for 4 nodes, 32 ranks\nExported,2026-01-31\n{CSV}"),
        CSV.lines()
            .map(|line| format!("run #1,{line}\n"))
            .collect::<String>()
            .replacen("run #1", "note", 1),
        CSV.lines().map(|line| format!("0,{line}\n")).collect::<String>().replacen('0', "", 1),
        CSV.replace("-1", "-1E+00").replace("65536", "6.5536e4"),
        saved(&|it| format!("\"{it}\""), ", ", "\n"),
        saved(&numbers(|it| format!("{it}.0")), ",", "\n"),
        saved(&numbers(|it| format!("{it},00")), ";", "\r"),
        rows().map(|row| row.into_iter().rev().collect::<Vec<_>>().join(",") + "\n").collect(),
    ] {
        assert_eq!(parse(&text), parse(CSV), "{text}");
    }
}

#[test]
fn a_bad_line_is_named_by_its_number_and_its_cause() {
    for (text, from, to, number, cause) in [
        (VERSION_1, "tuner 1", "tuner 2", 2, "version is \"2\""),
        (VERSION_1, "weft-tuner 1", "", 3, "needs the line `weft-tuner 1`"),
        (VERSION_1, "rails 4", "rails four", 5, "rails is \"four\""),
        (VERSION_1, "rails 4", "rail 4", 5, "neither a condition nor a rule"),
        (VERSION_1, "rails 4", "rails 4\r\n\r\nrails 2", 7, "an earlier line has rails \"4\""),
        (VERSION_1, "allgather", "alltoall", 11, "no collective"),
        (VERSION_1, "16MiB", "16 MiB", 10, "with no space"),
        (VERSION_1, "16MiB", "1KiB", 10, "is above the greatest"),
        (VERSION_1, "channels=8", "channels=65", 10, "from 0 to 64"),
        (VERSION_1, "channels=8", "channels 8", 10, "no option"),
        (VERSION_1, "channels=8", "chunk=8K", 10, "given twice"),
        (VERSION_1, "chunk=128KiB", "chunk=128", 10, "a chunk has 4KiB"),
        (VERSION_1, "tree ll128", "ring simple", 10, "takes no chunk"),
        (VERSION_1, "4    32", "0    32", 10, "nodes is \"0\""),
        (CSV, "tree,ll", "tree,lll", 2, "no protocol"),
        (CSV, "65536", "", 2, "max_bytes is empty"),
        (CSV, "65536", "64.000", 2, "decimals or thousands"),
        (CSV, "65536", "0.5", 2, "expected bytes"),
        (CSV, "4294967295", "4.29E+09", 3, "lost digits"),
        (CSV, "nNodes", "hosts", 1, "no column nNodes"),
        (CSV, ",numPipeOps,regBuff", "", 2, "column 9 has no heading"),
        (CSV, "numPipeOps,regBuff", ",", 2, "column 9 has no heading"),
        (CSV, "16,-1,1", "16,-1,1,,4", 4, "column 12 has no heading"),
        (CSV, "regBuff", "regBuf", 2, "\"regBuf\" has a number, and the heading has no regBuff"),
        (CSV, "\nallreduce,0,", "\n#REF!,0,", 2, "no collective"),
        (CSV, "regBuff", "nodes", 1, "two columns for nNodes"),
        (CSV, "-1,1,0", "-1,#N/A,0", 3, "pipelined is \"#N/A\""),
        (CSV, "-1,1,0", "-1,1,#REF!", 3, "registered is \"#REF!\""),
        (CSV, "collective_type", "alreduce,0,9,tre,l,-1,4,32\ncollective", 1, "no collective"),
        (CSV, "collective_type", "alreduce,0,9,tree\ncollective", 1, "this has 4"),
        (CSV, "collective_type", "allreduce 4 32 0 1M tree ll\ncollective", 1, "this has 1"),
        (CSV, CSV, "allreduce,0,65536,tree", 1, "this has 4"),
        (CSV, CSV, "", 1, "no rule"),
    ] {
        let bad = TunerFile::parse(text.replace(from, to).as_bytes()).unwrap_err();
        assert!(bad.number == number && bad.problem.contains(cause), "{to:?}: {bad}");
    }
}

#[test]
fn only_a_condition_that_both_have_can_differ() {
    let (file, mut here) = (parse(VERSION_1).conditions, Conditions::default());
    here.set(Condition::Nccl, "2.32.3").unwrap();
    assert_eq!(file.difference(&here), None);
    here.set(Condition::Rails, "2").unwrap();
    assert_eq!(file.difference(&here).unwrap(), "it is for rails \"4\", and this job has 2");
    assert_eq!(Conditions::default().difference(&here), None);
}

#[test]
fn damaged_files_give_a_short_error_or_rules_that_can_be_written_again() {
    let pieces = [
        "",
        ",",
        "\"",
        "\n",
        " ",
        "#",
        "=",
        "-",
        "é",
        "\0",
        "1e400",
        "99999999999999999999999999999999999999999",
    ];
    let mut random = SmallRng::seed_from_u64(1);
    for _ in 0..3000 {
        let mut bytes = [VERSION_1, CSV].choose(&mut random).unwrap().as_bytes().to_vec();
        for _ in 0..random.random_range(1..4) {
            let at = random.random_range(0..bytes.len() - 3);
            let piece = pieces.choose(&mut random).unwrap().bytes();
            bytes.splice(at..at + random.random_range(0..3), piece);
        }
        match TunerFile::parse(&bytes) {
            Ok(file) => assert_eq!(parse(&file.to_string()), file),
            Err(bad) => {
                assert!(bad.problem.len() < 400 && !bad.problem.contains(char::is_control), "{bad}")
            }
        }
    }
}
