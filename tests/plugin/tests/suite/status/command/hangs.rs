//! Jobs that hang or fail, with the calls that NCCL would have made.

use std::ffi::c_int;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use weft_host::{Code, Context, Handle};

use super::*;
use crate::assert_fails;

/// Ranks with the variables of torchrun. No other job on this machine has the same id, not even that
/// of another test in this process.
fn job(ranks: usize) -> Test {
    static JOBS: AtomicU32 = AtomicU32::new(0);
    let id = process::id() << 8 | JOBS.fetch_add(1, Ordering::Relaxed);
    let test = prepare(Test::group(ranks)).env("WORLD_SIZE", &ranks.to_string());
    let test = test.env("SLURM_JOB_ID", &id.to_string());
    (0..ranks).fold(test, |test, rank| test.env_of(rank, "RANK", &rank.to_string()))
}

/// A communicator of this job alone, and its name. NCCL has not met the other ranks yet.
fn begin(rank: &Rank, number: u64) -> (Context, String) {
    let id = env::var("SLURM_JOB_ID").unwrap().parse::<u64>().unwrap() << 32 | number;
    let context = rank.load().init(id).unwrap();
    context.properties(0).unwrap();
    (context, format!("{id:#x}"))
}

/// The same once it has met them, and reads the topology.
fn create(rank: &Rank, number: u64) -> (Context, String) {
    let (context, name) = begin(rank, number);
    context.properties(0).unwrap();
    (context, name)
}

/// Waits for all ranks, and gives their process ids.
fn meet(rank: &Rank, topic: &str) -> Vec<u32> {
    let notes = rank.gather(topic, &process::id().to_ne_bytes());
    notes.into_iter().map(|note| u32::from_ne_bytes(note.try_into().unwrap())).collect()
}

/// Rank 0 does `work`, while the others sleep.
fn observe(rank: &Rank, topic: &str, work: impl FnOnce(&[u32])) {
    let pids = meet(rank, topic);
    if rank.index == 0 {
        work(&pids);
        rank.announce(&format!("{topic}-seen"), &[]);
    }
    while rank.announcement(0, &format!("{topic}-seen")).is_none() {
        thread::sleep(Duration::from_millis(20));
    }
}

fn findings(command: &mut Command) -> Vec<Value> {
    let all: Value =
        serde_json::from_str(&stdout(command.arg("--json").output().unwrap())).unwrap();
    items(&all["findings"]).to_vec()
}

/// The first finding on this host that is about `communicator`.
fn first_about(communicator: &str) -> Option<Value> {
    findings(&mut weft_status()).into_iter().find(|it| it["communicator"] == communicator)
}

fn text(finding: &Value) -> &str {
    finding["text"].as_str().unwrap()
}

#[test]
fn a_rank_that_misses_the_first_collective_is_named_before_and_after_it_has_the_communicator() {
    job(3).run(|rank| {
        let _plugin = rank.load();
        let await_answer = |name: &str, pid: u32, wait: &str| {
            let is_it =
                |it: &Value| text(it).contains("ranks 0-1 have waited") && text(it).contains(wait);
            let found = until(|| first_about(name).filter(is_it));
            assert_eq!(
                [&found["kind"], &found["rank"], &found["pid"]],
                [&json!("absent"), &json!(2), &json!(pid)]
            );
        };
        let early = (rank.index < 2).then(|| begin(rank, 1));
        observe(rank, "creating", |pids| {
            await_answer(&early.as_ref().unwrap().1, pids[2], "to create")
        });

        let (context, name) = early.unwrap_or_else(|| begin(rank, 1));
        context.properties(0).unwrap();
        observe(rank, "created", |_| assert_eq!(first_about(&name), None));

        let _listener = (rank.index < 2).then(|| context.listen(0).unwrap());
        observe(rank, "listening", |pids| await_answer(&name, pids[2], "for connections"));
    });
}

#[test]
fn a_rank_in_the_wrong_group_is_found_through_a_launcher_though_a_host_never_answers() {
    job(3).run(|rank| {
        let rings = [1, 2].map(|number| {
            let (context, name) = create(rank, number);
            let (listener, handle) = context.listen(0).unwrap();
            let next = rank.gather(&name, &handle.bytes()).swap_remove((rank.index + 1) % 3);
            let mut next = Handle::from(<[u8; Handle::BYTES]>::try_from(next).unwrap());
            (post(|| context.connect(0, &mut next)), post(|| listener.accept()), name)
        });
        let (_, receiver, _) = &rings[usize::from(rank.index == 2)];
        let slot = Slot::incoming(receiver, Message::new(0, KIB));
        let mut request = post(|| receiver.irecv(&[slot.region()]));
        assert!(receiver.test(&mut request).unwrap().is_none());

        observe(rank, "stuck", |pids| {
            until(|| first_about(&rings[0].2).filter(|it| it["kind"] == "cycle"));
            let folder = tempfile::tempdir().unwrap();
            let task = |rank: &str| {
                let mut command = weft_status();
                command.args(["--all-hosts", "--timeout=2", "--rendezvous"]).arg(folder.path());
                command.env("RANK", rank).env("WORLD_SIZE", "3").stdout(Stdio::piped());
                command
            };
            let follower = task("1").spawn().unwrap();
            let all = findings(&mut task("0"));
            assert_eq!(stdout(follower.wait_with_output().unwrap()), "");

            let ours = Vec::from_iter(all.iter().filter(|it| text(it).contains(&rings[0].2)));
            assert_eq!((ours.len(), &ours[0]["pid"]), (1, &json!(pids[2])), "{ours:#?}");
            assert_contains(
                text(ours[0]),
                &format!("ranks 0-1 wait in communicator {} for rank 2 (", rings[0].2),
            );
            assert_contains(text(ours[0]), &format!("which waits in communicator {}", rings[1].2));
            assert!(
                all.iter().any(|it| text(it) == "task 2 of `weft status` never arrived"),
                "{all:#?}"
            );
        });
        drop((slot, rings));
        log::take();
    });
}

#[test]
fn a_failure_is_seen_at_once_names_rank_and_communicator_and_is_explained_after_the_job() {
    let folder = tempfile::tempdir().unwrap();
    let saved = folder.path().join("new");
    job(2).env("WEFT_STATUS_DIR", saved.to_str().unwrap()).run(|rank| {
        let (context, name) = create(rank, 1);
        if rank.index == 1 {
            let receiver = rank.accept(&context);
            let slot = Slot::incoming(&receiver, Message::new(0, MIB));
            let mut request = post(|| receiver.irecv(&[slot.region()]));
            assert!(receiver.test(&mut request).unwrap().is_none());
            own_port(|port| !items(&port["stalls"]).is_empty());
            drop((slot, receiver, context));
            return rank.barrier();
        }
        let (sender, own) = (rank.connect(&context), process::id());
        rank.barrier();
        let found = until(|| items(&json(own)["findings"]).first().cloned());
        assert_eq!(
            [&found["kind"], &found["communicator"]],
            [&json!("connection_failed"), &json!(name)]
        );
        assert_contains(text(&found), "its connection with rank 1 (");

        let slot = Slot::outgoing(&sender, Message::new(0, MIB));
        let warning = assert_fails(Code::RemoteError, sender.isend(slot.region()));
        for part in
            [&format!("isend: communicator {name}: "), "(rank 0, ", " (rank 1): the peer aborted"]
        {
            assert_contains(&warning, part);
        }
    });

    let mut names = Vec::from_iter(fs::read_dir(&saved).unwrap().map(|it| it.unwrap().path()));
    names.sort();
    let read = |path: &Path| serde_json::from_slice::<Value>(&fs::read(path).unwrap()).unwrap();
    let heads = names
        .iter()
        .map(|it| read(it))
        .map(|it| json!([it["format"], it["processes"][0]["saved_on"]]));
    assert_eq!(Vec::from_iter(heads), [json!([1, "error"]), json!([1, "abort"])]);
    let first = findings(Command::new(artifacts::weft()).arg("status").arg(&saved)).remove(0);
    assert_eq!([&first["kind"], &first["rank"]], [&json!("awaited"), &json!(0)], "{first:#}");
}

#[test]
fn a_job_that_ends_well_leaves_nothing_and_a_folder_that_cannot_be_used_is_a_warning() {
    let folder = tempfile::tempdir().unwrap();
    let carry = |rank: &Rank| {
        let (sender, receiver) = connect_locally(&rank.init(), 0);
        assert_carries(&sender, &receiver);
    };
    prepare(Test::solo()).env("WEFT_STATUS_DIR", folder.path().to_str().unwrap()).run(carry);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    prepare(Test::solo()).env("WEFT_STATUS_DIR", "/dev/null/folder").run(|rank| {
        carry(rank);
        assert_contains(
            &until(|| log::take_warnings().pop()),
            "WEFT_STATUS_DIR, /dev/null/folder: ",
        );
    });
}

static IS_HELD: AtomicBool = AtomicBool::new(false);

extern "C" fn stand_still(_: c_int) {
    while IS_HELD.load(Ordering::Relaxed) {
        thread::sleep(Duration::from_millis(1));
    }
}

/// The kind of this process's first finding, while its `thread` stands still wherever it was.
fn kind_while_holding(thread: i32) -> Value {
    IS_HELD.store(true, Ordering::Relaxed);
    // SAFETY: the handler only sleeps, and the thread is one of this process.
    unsafe {
        libc::signal(libc::SIGUSR1, stand_still as extern "C" fn(c_int) as usize);
        libc::syscall(libc::SYS_tgkill, process::id(), thread, libc::SIGUSR1);
    }
    let kind = json(process::id())["findings"][0]["kind"].clone();
    IS_HELD.store(false, Ordering::Relaxed);
    // Otherwise the next signal would find it in the same place.
    thread::sleep(Duration::from_millis(10));
    kind
}

#[test]
fn a_process_that_is_stuck_in_a_call_is_a_finding() {
    prepare(Test::solo()).run(|rank| {
        let (_sender, receiver) = connect_locally(&rank.init(), 0);
        let slot = Slot::incoming(&receiver, Message::new(0, KIB));
        let mut request = post(|| receiver.irecv(&[slot.region()]));
        let caller = rustix::thread::gettid().as_raw_nonzero().get();
        let spin =
            || (0..1000).for_each(|_| assert!(receiver.test(&mut request).unwrap().is_none()));
        calling(spin, || until(|| (kind_while_holding(caller) == "busy").then_some(())));

        let threads = fs::read_dir("/proc/self/task").unwrap().map(|it| it.unwrap().path());
        let is_ours = |it: &Path| {
            fs::read_to_string(it.join("comm")).is_ok_and(|it| it == "weft-background\n")
        };
        let background = threads.into_iter().find(|it| is_ours(it)).unwrap();
        let background = background.file_name().unwrap().to_str().unwrap().parse().unwrap();
        until(|| (kind_while_holding(background) == "silent").then_some(()));
    });
}
