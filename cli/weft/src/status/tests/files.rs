//! Saved status, as releases have written it and as people collect it.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use super::hangs::Job;
use super::*;
use crate::status::{documents, files};

/// Each must open in every later release, so none may be changed.
const UNVERSIONED: &str = include_str!("samples/unversioned.json");
const FORMAT_1: &str = include_str!("samples/format-1.json");

fn answer(bytes: impl AsRef<[u8]>) -> Result<Vec<String>, String> {
    let mut surveys = Vec::new();
    documents::parse(bytes.as_ref(), &mut surveys).map_err(|error| error.to_string())?;
    Ok(findings::of(&Survey::merge(surveys), Scope::Job).into_iter().map(|it| it.text).collect())
}

fn documents() -> Vec<Value> {
    let job = Job::of(3).waits(Some(CommunicatorId(u64::MAX)), &[(0, 1), (1, 2)]);
    job.0.iter().map(|it| serde_json::to_value(Saved::from(it)).unwrap()).collect()
}

#[test]
fn what_each_release_has_saved_still_opens() {
    let first = "vm process 6855 has kept 4 requests of 1 process waiting for up to 2.6 s;";
    assert!(answer(UNVERSIONED).unwrap()[0].starts_with(first));

    // Three PyTorch jobs. The first two lines are what the ranks of one left as they died.
    let texts = answer(FORMAT_1).unwrap();
    let starts = [
        "rank 1 (vm process 856) was lost to rank 0 in communicator 0xa35485e87e48cf91;",
        "rank 2 (vm process 846) never came: ranks 0-1 have waited 1.7 s to create",
        "rank 2 (vm process 867) has kept 10 requests of 2 processes waiting for up to 10.9 s",
        "rank 0 (vm process 863): NCCL was given an error in communicator 0xa35485e87e48cf91: vm",
    ];
    assert!(
        starts.iter().enumerate().all(|(at, start)| texts[at].starts_with(start)),
        "{texts:#?}"
    );
}

#[test]
fn the_answer_is_the_same_however_the_output_was_collected() {
    let pretty = Vec::from_iter(documents().iter().map(|it| format!("{it:#}\n")));
    let plain = pretty.concat();
    let expected = answer(&plain).unwrap();
    assert!(
        expected[0].starts_with("rank 2") && expected[0].contains("0xffffffffffffffff"),
        "{expected:?}"
    );

    // The lines of all hosts take turns, as under a launcher.
    let labelled = |label: fn(usize) -> String| {
        let lines = pretty.iter().enumerate().flat_map(|(rank, text)| {
            text.lines()
                .enumerate()
                .map(move |(turn, line)| (turn, format!("{}{line}\n", label(rank))))
        });
        let mut lines = Vec::from_iter(lines);
        lines.sort();
        lines.into_iter().map(|(_, line)| line).collect::<String>()
    };
    // Open MPI tags each piece that it reads, and the pieces of all ranks take turns.
    let tagged = |piece_bytes| {
        let pieces = pretty.iter().enumerate().flat_map(|(rank, text)| {
            let tag = move |line| format!("[1,{rank}]<stdout>:{line}");
            let pieces = text.as_bytes().chunks(piece_bytes).map(|it| str::from_utf8(it).unwrap());
            pieces.map(move |it| String::from_iter(it.split_inclusive('\n').map(tag))).enumerate()
        });
        let mut pieces = Vec::from_iter(pieces);
        pieces.sort();
        Vec::from_iter(pieces.into_iter().map(|it| it.1)).join("[1,0]<stderr>:a warning\n")
    };
    let label = |rank: usize| pretty[rank].lines().map(move |line| format!("h{rank}: {line}\n"));
    let mixed = pretty[0].clone() + &String::from_iter(label(1)) + &documents()[2].to_string();
    let utf_16 =
        format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    for bytes in [
        documents().iter().map(Value::to_string).collect::<String>().into_bytes(),
        format!("\u{feff}{}", plain.replace('\n', "\r\n")).into_bytes(),
        format!("srun: job 7 queued\n{}", pretty.join("Connection to h closed.\n")).into_bytes(),
        plain.repeat(2).into_bytes(),
        utf_16,
        labelled(|rank| format!("{rank:2}: ")).into_bytes(),
        labelled(|rank| format!("[1,{rank}]<stdout>:")).into_bytes(),
        labelled(|rank| format!("[prterun-a-7@1,{rank}]<stdout>: ")).into_bytes(),
        labelled(|rank| format!("[{rank}] ")).into_bytes(),
        labelled(|rank| format!("[pod/worker-{rank}/main] ")).into_bytes(),
        labelled(|rank| format!("h{}\t", 10_usize.pow(rank as u32))).into_bytes(),
        tagged(1).into_bytes(),
        tagged(333).into_bytes(),
        mixed.into_bytes(),
        Value::from(documents()).to_string().into_bytes(),
        format!("{:#}", Value::from(documents())).into_bytes(),
        format!("pdsh@login: h9: ssh exited\n{}", labelled(|rank| format!("h{rank}: ")))
            .into_bytes(),
    ] {
        assert_eq!(answer(&bytes).as_ref(), Ok(&expected), "{}", String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn what_cannot_be_read_says_why() {
    let changed = |pointer: &str, value: Value| {
        let mut document = documents().remove(0);
        *document.pointer_mut(pointer).unwrap() = value;
        document.to_string()
    };
    for (text, cause) in [
        (String::new(), "no output of `weft status --json`"),
        ("h0 process 1 (python): 1 port".into(), "no output of `weft status --json`"),
        (r#"{"name": "other"}"#.into(), "missing field `processes`"),
        (documents()[0].to_string()[..200].into(), "a document is cut short"),
        ("09:00:01 {\n09:00:02 }\n".into(), "`09:00:01` is cut short, or its lines have different"),
        (r#"{"format": 2, "processes": 7}"#.into(), "only a later release"),
        (changed("/processes/0/ports/0/stalls/0/peer", json!(5)), "names a peer"),
        (changed("/processes/0/communicators/0/id", json!("a")), "named like 0x1f"),
    ] {
        let error = answer(&text).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_document_that_is_cut_anywhere_is_reported_and_hides_no_other() {
    let pretty = Vec::from_iter(documents().iter().map(|it| format!("{it:#}\n")));
    for cut in (1..pretty[1].len() - 2).step_by(23) {
        for end in ["", "\n"] {
            let text = [&pretty[0], &pretty[1][..cut], end, &pretty[2]].concat();
            let mut surveys = Vec::new();
            let outcome = documents::parse(text.as_bytes(), &mut surveys);
            let ranks = Vec::from_iter(Survey::merge(surveys).processes.iter().map(|it| it.rank));
            assert!(outcome.is_err() && ranks == [Some(0), Some(2)], "{outcome:?}: {text}");
        }
    }
}

#[test]
fn a_line_of_the_job_that_seems_to_open_a_document_hides_none() {
    let pretty = format!("config {{\n{:#}", documents()[0]);
    let text = String::from_iter(pretty.lines().map(|line| format!("0: {line}\n")));
    let mut surveys = Vec::new();
    let error = documents::parse(text.as_bytes(), &mut surveys).unwrap_err().to_string();
    assert!(surveys.len() == 1 && error.contains("labelled `0: config`"), "{error}");
}

/// Puts the largest number that fits in place of each count, id and age.
fn inflate(value: &mut Value, name: &str) {
    match value {
        Value::Object(fields) => fields.iter_mut().for_each(|(name, it)| inflate(it, name)),
        Value::Array(items) => items.iter_mut().for_each(|it| inflate(it, name)),
        Value::Number(_) => match name {
            "format" | "peer" | "rail" | "peer_rail" | "rank" => {}
            "pid" | "own_pid" | "ranks" => *value = json!(u32::MAX),
            _ => *value = json!(u64::MAX),
        },
        _ => {}
    }
}

#[test]
fn the_largest_numbers_overflow_nothing() {
    let mut surveys = Vec::new();
    for mut document in serde_json::Deserializer::from_str(FORMAT_1).into_iter().map(Result::unwrap)
    {
        inflate(&mut document, "");
        surveys.push(serde_json::from_value(document).unwrap());
    }
    let survey = Survey::merge(surveys);
    let text = tables(&survey, Scope::Job, &History::default());
    assert!(text.contains("-4294967294 of a job of 4294967295 gave no status"), "{text}");
    prometheus::of(&survey).encode().unwrap();
}

#[test]
fn a_bad_file_in_a_folder_is_a_finding_and_two_runs_in_one_are_pointed_out() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
    let read = |path: &Path| files::read(&[path]).map(|it| findings::of(&it, Scope::Job));
    write("log.txt", "no status");
    assert!(format!("{:#}", read(folder.path()).unwrap_err()).contains("no *.json file"));
    write("cut\x1b.json", "{");
    assert!(read(folder.path()).unwrap_err().to_string().contains("cut\\u{1b}.json: a document"));

    let mut documents = documents();
    documents.push(documents[2].clone());
    for field in ["own_pid", "started_unix_us", "taken_unix_us"] {
        documents[3]["processes"][0][field] = json!(2_000_000_000);
    }
    documents.iter().enumerate().for_each(|(at, it)| write(&format!("{at}.json"), &it.to_string()));
    let texts = Vec::from_iter(read(folder.path()).unwrap().into_iter().map(|it| it.text));
    assert!(texts[0].starts_with("rank 2 (h1 process 102) has kept"), "{texts:#?}");
    assert!(
        texts[1].contains("cut\\u{1b}.json: a document") && texts[2].contains("several runs"),
        "{texts:#?}"
    );
}
