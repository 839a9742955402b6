//! `ncclTunerPlugin_v2` to `v7`. The tuner rules out the choices that would corrupt data, follows
//! the rules of `WEFT_TUNER_FILE`, and leaves the rest to NCCL.
//!
//! NCCL looks here only if `NCCL_TUNER_PLUGIN` names no other tuner. An error would fail the
//! collective, so a call with missing or odd arguments changes nothing and succeeds.

mod trials;

use std::ffi::c_int;
use std::ptr::null_mut;

use nccl_sys::*;
use parking_lot::Mutex;
use weft_runtime::Result;
use weft_runtime::tuning::{Communicator, Tuning};
use weft_tuner::{Choice, Collective, Costs, Named, Pair, Question, Shape};

use crate::boundary::{Any, Out, Table, adapters, guard, out};
use crate::{logger, session};

/// What a tuner's `ctx` points to.
type Context = Mutex<Communicator>;

macro_rules! table {
    ($symbol:ident: $type:ident { $init:ident, $choose:ident, $end:ident $(, $chunk:ident)? }) => {
        #[unsafe(no_mangle)]
        static $symbol: Table<$type> = Table($type {
            name: c"Weft".as_ptr(),
            init: Some($init),
            getCollInfo: Some($choose),
            $end: Some(finalize),
            $(getChunkSize: Some($chunk),)?
        });
    };
}

table!(ncclTunerPlugin_v2: ncclTuner_v2_t { init_v2, choose_v2, destroy });
table!(ncclTunerPlugin_v3: ncclTuner_v3_t { init_v2, choose_v3, destroy });
table!(ncclTunerPlugin_v4: ncclTuner_v4_t { init_v2, choose, destroy });
table!(ncclTunerPlugin_v5: ncclTuner_v5_t { init_v5, choose, finalize });
table!(ncclTunerPlugin_v6: ncclTuner_v6_t { init_v6, choose, finalize, chunk_size });
table!(ncclTunerPlugin_v7: ncclTuner_v7_t { init_v7, choose, finalize, chunk_size });

type Logger = ncclDebugLogger_t;
type Domains = *mut ncclNvlDomainInfo_v5_t;

adapters! {
    init_v2(ranks: usize, nodes: usize, logger: Logger, ctx: Out) => init(ctx, None, Shape { nodes, ranks }, logger, false);
    init_v5(ctx: Out, id: u64, ranks: usize, nodes: usize, logger: Logger, _: Domains, _: *mut ncclTunerConstants_v5_t) => init(ctx, Some(id), Shape { nodes, ranks }, logger, false);
    init_v6(ctx: Out, id: u64, ranks: usize, nodes: usize, logger: Logger, _: Domains, _: *mut ncclTunerConstants_v5_t) => init(ctx, Some(id), Shape { nodes, ranks }, logger, true);
    init_v7(ctx: Out, id: u64, ranks: usize, nodes: usize, logger: Logger, _: Domains, _: *mut ncclTunerConstants_v7_t) => init(ctx, Some(id), Shape { nodes, ranks }, logger, true);

    choose_v3(ctx: Any, func: ncclFunc_t, bytes: usize, pipelined: c_int, costs: *mut *mut f32, rows: c_int, columns: c_int, channels: *mut c_int) => choose(ctx, func, bytes, pipelined, costs, rows, columns, 0, channels);
}

unsafe fn init(
    ctx: Out,
    id: Option<u64>,
    shape: Shape,
    logger: Logger,
    has_chunks: bool,
) -> ncclResult_t {
    guard("tuner init", || {
        logger::use_logger(logger);
        // SAFETY: NCCL passes null or a valid out-parameter.
        let ctx = unsafe { out("ctx", ctx, null_mut()) }?;
        let start = |tuning: Result<&Tuning>| Communicator::new(tuning, id, shape, has_chunks);
        let communicator = match session::network() {
            Ok(network) => start(network.tuning_or_bad_file()),
            // The tuner tables that have chunk sizes came with net v12, which dates an NCCL that
            // hides its version.
            Err(_) => {
                start(Ok(&Tuning::without_network(logger::owner(logger, has_chunks.then_some(12)))))
            }
        }?;
        *ctx = Box::into_raw(Box::new(Context::new(communicator))).cast();
        Ok(())
    })
}

unsafe extern "C" fn finalize(ctx: Any) -> ncclResult_t {
    guard("tuner finalize", || {
        if !ctx.is_null() {
            // SAFETY: `init` made this box, and NCCL gives it up here.
            drop(unsafe { Box::from_raw(ctx.cast::<Context>()) });
        }
        Ok(())
    })
}

/// # Safety
/// `ctx` is null, or came from `init` and has not been finalized.
unsafe fn context<'a>(ctx: Any) -> Option<&'a Context> {
    // SAFETY: the caller passes null or a context that is still alive.
    unsafe { ctx.cast::<Context>().as_ref() }
}

fn question(func: ncclFunc_t, bytes: usize, pipelined: c_int, registered: c_int) -> Question {
    let (collective, pipelined) = (Collective::from_number(func), pipelined.max(0) as usize);
    Question { collective, bytes, pipelined, is_registered: registered != 0 }
}

/// # Safety
/// `channels` is null, or NCCL's out-parameter.
unsafe fn set_channels(channels: *mut c_int, choice: Choice) {
    // SAFETY: the caller passes null or a valid out-parameter.
    if let (Some(channels), Some(count)) = (unsafe { channels.as_mut() }, choice.channels) {
        *channels = count as c_int;
    }
}

/// The v2 table has no costs to edit. The tuner names an algorithm and a protocol, or leaves both
/// to NCCL.
unsafe extern "C" fn choose_v2(
    ctx: Any,
    func: ncclFunc_t,
    bytes: usize,
    _collnet: c_int,
    nvls: c_int,
    pipelined: c_int,
    algorithm: *mut c_int,
    protocol: *mut c_int,
    channels: *mut c_int,
) -> ncclResult_t {
    guard("getCollInfo", || {
        // SAFETY: NCCL passes null or the `ctx` from `init`, and null or valid out-parameters.
        let given = unsafe { (context(ctx), algorithm.as_mut(), protocol.as_mut()) };
        if let (Some(context), Some(algorithm), Some(protocol)) = given
            && let Some(choice) =
                context.lock().name(&question(func, bytes, pipelined, 0), nvls == 1)
        {
            (*algorithm, *protocol) =
                (choice.pair.algorithm as c_int, choice.pair.protocol as c_int);
            // SAFETY: NCCL passes null or a valid out-parameter.
            unsafe { set_channels(channels, choice) };
        }
        Ok(())
    })
}

unsafe extern "C" fn choose(
    ctx: Any,
    func: ncclFunc_t,
    bytes: usize,
    pipelined: c_int,
    costs: *mut *mut f32,
    algorithms: c_int,
    protocols: c_int,
    registered: c_int,
    channels: *mut c_int,
) -> ncclResult_t {
    guard("getCollInfo", || {
        // SAFETY: NCCL passes null or the `ctx` from `init`.
        let given =
            (unsafe { context(ctx) }, usize::try_from(algorithms), usize::try_from(protocols));
        let (false, (Some(context), Ok(rows), Ok(columns))) = (costs.is_null(), given) else {
            return Ok(());
        };
        // SAFETY: despite its type, `costs` points to one flat array of `rows * columns` floats.
        let costs = unsafe { std::slice::from_raw_parts_mut(costs.cast::<f32>(), rows * columns) };
        let question = question(func, bytes, pipelined, registered);
        if let Some(choice) = context.lock().choose(&question, &mut Costs::new(costs, columns))? {
            // SAFETY: NCCL passes null or a valid out-parameter.
            unsafe { set_channels(channels, choice) };
        }
        Ok(())
    })
}

unsafe extern "C" fn chunk_size(
    ctx: Any,
    func: ncclFunc_t,
    _bytes: usize,
    algorithm: c_int,
    protocol: c_int,
    _channels: c_int,
    chunk: *mut usize,
) -> ncclResult_t {
    guard("getChunkSize", || {
        // SAFETY: NCCL passes null or the `ctx` from `init`, and null or a valid out-parameter.
        if let (Some(context), Some(chunk)) = unsafe { (context(ctx), chunk.as_mut()) } {
            let pair = Pair::from_numbers(algorithm, protocol);
            *chunk = context.lock().chunk(Collective::from_number(func), pair, *chunk);
        }
        Ok(())
    })
}
