use std::io::Write;
use std::net::TcpListener;
use std::thread;

use tempfile::TempDir;

use super::*;

const LONG: Duration = Duration::from_secs(60);

fn place(variables: &str) -> Result<Place> {
    let pairs = || variables.split(' ').filter_map(|pair| pair.split_once('='));
    Place::read(&Options::default(), |name| Some(pairs().find(|it| it.0 == name)?.1.to_owned()))
}

/// A place to meet at, for each way of meeting.
fn sites() -> (TempDir, [Options; 2]) {
    let folder = TempDir::new().unwrap();
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let by_tcp = Options { rendezvous_port: Some(port), ..Options::default() };
    let by_folder = Options { rendezvous: Some(folder.path().into()), ..Options::default() };
    (folder, [by_tcp, by_folder])
}

fn meet(options: &Options, rank: usize, size: usize, patience: Duration) -> Result<Cluster> {
    let variables = format!("RANK={rank} WORLD_SIZE={size} MASTER_ADDR=127.0.0.1");
    let place = place(&format!("{variables} SLURMD_NODENAME=host{rank}"))?;
    Cluster::meet(place, options, "test", patience)
}

/// Runs `rank` for each of `count` at once.
fn together<T: Send>(count: usize, rank: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let rank = &rank;
    thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || rank(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn the_innermost_launcher_gives_the_rank() {
    let srun = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=1";
    let mpirun = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=3";
    for (variables, expected) in [
        (String::new(), (0, 1, 0)),
        ("SLURM_PROCID=0 SLURM_NTASKS=16".into(), (0, 1, 0)),
        (srun.into(), (1, 2, 1)),
        (format!("{srun} WORLD_SIZE=16"), (1, 2, 1)),
        (format!("{srun} RANK=1 WORLD_SIZE=2"), (1, 2, 1)),
        (format!("{srun} {mpirun}"), (5, 8, 3)),
        (format!("{srun} RANK=9 WORLD_SIZE=16 LOCAL_RANK=2"), (9, 16, 2)),
    ] {
        let place = place(&variables).unwrap();
        assert_eq!((place.rank, place.size, place.local_rank), expected, "{variables}");
    }
    for wrong in ["RANK=2 WORLD_SIZE=2", "RANK=x WORLD_SIZE=2", "RANK=0", "RANK=0 WORLD_SIZE=0"] {
        assert!(place(wrong).unwrap_err().to_string().contains("RANK"), "{wrong}");
    }
}

#[test]
fn rank_0_is_found_beside_torchruns_store_or_on_slurms_first_node() {
    let address = |variables: &str| {
        let place = place(variables).unwrap();
        place.leader_address(None).map(|(host, port)| format!("{host}:{port}"))
    };
    let plain = "RANK=1 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=7000";
    assert_eq!(address(plain).unwrap(), "a:7000");
    assert_eq!(address(&format!("{plain} TORCHELASTIC_RUN_ID=none")).unwrap(), "a:7001");
    assert_eq!(address(&format!("{plain} LOCAL_WORLD_SIZE=2")).unwrap(), "127.0.0.1:7000");
    let srun = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=n[09-10]";
    assert_eq!(address(srun).unwrap(), "n09:29500");
    assert_eq!(place(srun).unwrap().host_of(1).unwrap(), "n10");
    let nested = format!("{srun} {plain} TORCHELASTIC_RUN_ID=none");
    assert_eq!(place(&nested).unwrap().host_of(1), None);
    assert!(address("RANK=1 WORLD_SIZE=2").unwrap_err().to_string().contains("--rendezvous"));
}

#[test]
fn node_lists_expand_as_in_slurm() {
    let expanded = nodelist::expand("r[1-2]n[09-10],nid[000101,000200],x").unwrap();
    assert_eq!(expanded, ["r1n09", "r1n10", "r2n09", "r2n10", "nid000101", "nid000200", "x"]);
    for wrong in ["a[2-1]", "a[1", "a[x]", "a[]", "a[0-99999999999]", "a[0-999]b[0-999]"] {
        assert!(nodelist::expand(wrong).is_err(), "{wrong}");
    }
}

#[test]
fn values_reach_every_rank_and_the_folder_is_left_empty() {
    let (folder, sites) = sites();
    for options in &sites {
        together(4, |rank| {
            let mut cluster = meet(options, rank, 4, LONG).unwrap();
            let text = |rank: usize| "a\n".repeat(rank * 10_000);
            let all = cluster.gather(text(rank)).unwrap();
            assert_eq!(all, (rank == 0).then(|| (0..4).map(text).map(Ok).collect()));
            assert_eq!(cluster.broadcast((rank == 0).then_some(7)).unwrap(), 7);
            assert_eq!(cluster.scatter((rank == 0).then(|| vec![0, 2, 4, 6])).unwrap(), 2 * rank);
            assert_eq!(cluster.host(0), Some("host0"));
            assert_eq!(cluster.host(3), [0, 3].contains(&rank).then_some("host3"));
        });
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn ranks_that_are_absent_gone_garbled_or_late_are_reported() {
    let (_folder, sites) = sites();
    together(2, |site| {
        together(5, |rank| {
            let patience = if rank == 0 { Duration::from_secs(2) } else { LONG };
            let mut cluster = meet(&sites[site], rank, 6, patience).unwrap();
            match rank {
                0 => {
                    let losses = [Loss::Died, Loss::Garbled, Loss::Late(2), Loss::NeverArrived];
                    let expected = [Ok(0), Ok(1)].into_iter().chain(losses.map(Err));
                    assert_eq!(cluster.gather(0).unwrap(), Some(expected.collect()));
                }
                1 => drop(cluster.gather(1)),
                2 => return,
                3 => drop(cluster.gather("text".to_owned())),
                _ => {}
            }
            let last = cluster.broadcast((rank == 0).then_some(7));
            assert_eq!(last.is_ok(), rank < 2);
            assert!(last.err().is_none_or(|error| error.is::<LeaderLost>()));
        })
    });
}

#[test]
fn a_missing_leader_is_an_error() {
    for options in &sites().1 {
        let error = meet(options, 1, 2, Duration::from_millis(50)).err().unwrap();
        assert_eq!(error.downcast_ref::<LeaderLost>().unwrap().loss, Loss::NeverArrived);
    }
}

#[test]
fn strangers_and_ranks_of_other_jobs_are_turned_away() {
    let (folder, sites) = sites();
    let stale = folder.path().join("weft-link--stale");
    std::fs::create_dir(&stale).unwrap();
    let hello = serde_json::json!({
        "weft_token": vec![0; 16], "host": "old", "rank": 1, "size": 2, "purpose": "test"
    });
    std::fs::write(stale.join("up-0"), format!("{hello}\n")).unwrap();
    for options in &sites {
        together(2, |rank| {
            if rank == 1 {
                let error = meet(options, 1, 3, LONG).err().unwrap();
                assert!(format!("{error:#}").contains("rank 1 of 3"), "{error:#}");
                if let Some(port) = options.rendezvous_port {
                    let mut stranger = tcp::dial(("127.0.0.1", port), LONG).unwrap();
                    let _ = stranger.write_all(&[b'x'; 1 << 16]);
                }
            }
            assert_eq!(meet(options, rank, 2, LONG).unwrap().host(1), Some("host1"));
        });
    }
}
