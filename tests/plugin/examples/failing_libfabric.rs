//! A libfabric for `WEFT_LIBFABRIC` that passes each call on to the one in `FAILING_LIBFABRIC_REAL`,
//! but for one, which fails. With `FAILING_LIBFABRIC_EAGAIN=N`, one post in N is refused at random.
//! With `FAILING_LIBFABRIC_WIDE_GPU_KEYS`, the key of GPU memory has more than 32 bits.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::{self, offset_of};
use std::sync::{LazyLock, Mutex};
use std::{env, ptr, slice};

use libfabric_sys::*;

const POSTS: [&CStr; 6] = [c"send", c"recv", c"write", c"writedata", c"writemsg", c"read"];

/// No function takes more than this, or anything but integers and pointers.
type Function =
    unsafe extern "C" fn(usize, usize, usize, usize, usize, usize, usize, usize, usize) -> isize;

static REAL: LazyLock<Library> = LazyLock::new(|| {
    // SAFETY: the test has said that it is libfabric.
    unsafe { Library::open(&env::var_os("FAILING_LIBFABRIC_REAL").unwrap()) }.unwrap()
});
static EAGAIN: LazyLock<Option<u64>> =
    LazyLock::new(|| env::var("FAILING_LIBFABRIC_EAGAIN").ok().map(|n| n.parse().unwrap()));

struct Call {
    name: &'static CStr,
    function: usize,
    /// Which call from now fails, or 0.
    countdown: u64,
}

struct State {
    calls: Vec<Call>,
    /// The address of each of the provider's tables, and of our copy.
    tables: Vec<(usize, usize)>,
    random: u64,
    refusals: u64,
}

static STATE: Mutex<State> =
    Mutex::new(State { calls: Vec::new(), tables: Vec::new(), random: 1, refusals: 0 });

thread_local! {
    /// What the provider calls for itself is left alone.
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

impl State {
    fn wrap(&mut self, name: &'static CStr, function: usize) -> Function {
        let known = self.calls.iter().position(|it| (it.name, it.function) == (name, function));
        WRAPPERS[known.unwrap_or_else(|| {
            self.calls.push(Call { name, function, countdown: 0 });
            self.calls.len() - 1
        })]
    }

    /// The error that this call is to give, if any.
    fn verdict(&mut self, index: usize) -> Option<isize> {
        let call = &mut self.calls[index];
        let fails = call.countdown == 1;
        call.countdown = call.countdown.saturating_sub(1);
        if fails {
            return Some(-libc::EIO as isize);
        }
        let one_in = EAGAIN.filter(|_| POSTS.contains(&call.name))?;
        self.random = self.random.wrapping_mul(6364136223846793005).wrapping_add(1);
        (self.random >> 33).is_multiple_of(one_in).then(|| {
            self.refusals += 1;
            -libc::EAGAIN as isize
        })
    }
}

/// Points `table` at a copy in which the functions at these offsets are wrapped.
///
/// # Safety
/// It is a table of libfabric's, which starts with its size and lives for good.
unsafe fn divert<T>(table: &mut *mut T, functions: &[(&'static CStr, usize)]) {
    let (mut state, real) = (STATE.lock().unwrap(), table.cast::<usize>());
    let known = state.tables.iter().find(|it| it.0 == real as usize).map(|it| it.1);
    let copy = known.unwrap_or_else(|| {
        // SAFETY: the caller vouches for it.
        let copy = unsafe { slice::from_raw_parts(real, *real / size_of::<usize>()) };
        let copy = copy.to_vec().leak();
        for &(name, offset) in functions {
            let slot = &mut copy[offset / size_of::<usize>()];
            *slot = state.wrap(name, *slot) as usize;
        }
        state.tables.push((real as usize, copy.as_ptr() as usize));
        copy.as_ptr() as usize
    });
    *table = copy as *mut T;
}

/// Wraps the functions of what a call of `name` has opened, if it opens anything.
///
/// # Safety
/// That call has succeeded with `arguments`.
unsafe fn divert_opened(name: &CStr, arguments: [usize; 9]) {
    macro_rules! divert {
        ($at:literal, $object:ty, $($($field:ident).+: $table:ty[$($function:ident)*]),*) => {
            // SAFETY: that argument points to the new object, which nothing else uses yet.
            unsafe {
                let object = &mut **(arguments[$at] as *mut *mut $object);
                $(divert(&mut object.$($field).+, &[$((
                    CStr::from_bytes_with_nul(concat!(stringify!($function), "\0").as_bytes()).unwrap(),
                    offset_of!($table, $function),
                )),*]);)*
            }
        };
    }
    match name.to_bytes() {
        b"fabric" => divert!(1, fid_fabric, ops: fi_ops_fabric[domain eq_open]),
        b"domain" => divert!(2, fid_domain,
            ops: fi_ops_domain[av_open cq_open endpoint], mr: fi_ops_mr[regattr]),
        b"regattr" if env::var_os("FAILING_LIBFABRIC_WIDE_GPU_KEYS").is_some() => {
            // SAFETY: those arguments point to the attributes and to the new region.
            unsafe {
                if (*(arguments[1] as *const fi_mr_attr)).iface == FI_HMEM_CUDA {
                    (**(arguments[3] as *mut *mut fid_mr)).key |= 1 << 32;
                }
            }
        }
        b"av_open" => divert!(2, fid_av, ops: fi_ops_av[insert remove]),
        b"cq_open" => divert!(2, fid_cq, ops: fi_ops_cq[readfrom readerr]),
        b"endpoint" => divert!(2, fid_ep,
            fid.ops: fi_ops[bind control], ops: fi_ops_ep[getopt setopt], cm: fi_ops_cm[getname],
            msg: fi_ops_msg[send recv], rma: fi_ops_rma[write writedata writemsg read]),
        _ => {}
    }
}

#[allow(clippy::too_many_arguments)]
unsafe extern "C" fn wrapper<const INDEX: usize>(
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
    g: usize,
    h: usize,
    i: usize,
) -> isize {
    let mut state = STATE.lock().unwrap();
    let Call { name, function, .. } = state.calls[INDEX];
    if !IS_INSIDE.get()
        && let Some(error) = state.verdict(INDEX)
    {
        return error;
    }
    drop(state);
    let was_inside = IS_INSIDE.replace(true);
    // SAFETY: the arguments are the caller's, and the function ignores those beyond its own.
    let status = unsafe { mem::transmute::<usize, Function>(function)(a, b, c, d, e, f, g, h, i) };
    IS_INSIDE.set(was_inside);
    if !was_inside && status as c_int == 0 {
        // SAFETY: it has succeeded.
        unsafe { divert_opened(name, [a, b, c, d, e, f, g, h, i]) };
    }
    status
}

macro_rules! wrappers {
    ($($index:literal)*) => { [$(wrapper::<$index>),*] };
}

const WRAPPERS: [Function; 32] = wrappers!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31);

/// Exports one of the real library's functions. With a name, it can be made to fail.
macro_rules! export {
    ($($name:literal)? $function:ident($($argument:ident: $type:ty),*) -> $result:ty) => {
        /// # Safety
        /// As for libfabric's.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $function($($argument: $type),*) -> $result {
            let function = REAL.$function;
            $(
                let wrapper = STATE.lock().unwrap().wrap($name, function as usize);
                // SAFETY: a wrapper stands in for any function of integers and pointers.
                let function = unsafe { same_type(function, wrapper) };
            )?
            // SAFETY: the caller vouches for the arguments.
            unsafe { function($($argument),*) }
        }
    };
}

/// # Safety
/// `T` is a function pointer that `wrapper` can stand in for.
unsafe fn same_type<T>(_: T, wrapper: Function) -> T {
    // SAFETY: both are function pointers.
    unsafe { mem::transmute_copy(&wrapper) }
}

export!(fi_version() -> u32);
export!(fi_dupinfo(info: *const fi_info) -> *mut fi_info);
export!(fi_freeinfo(info: *mut fi_info) -> ());
export!(fi_strerror(code: c_int) -> *const c_char);
export!(c"getinfo" fi_getinfo(version: u32, node: *const c_char, service: *const c_char, flags: u64,
    hints: *const fi_info, out: *mut *mut fi_info) -> c_int);
export!(c"fabric" fi_fabric(attr: *mut fi_fabric_attr, out: *mut *mut fid_fabric,
    context: *mut c_void) -> c_int);

/// The name of function `index`, in the order in which they were met, or null.
#[unsafe(no_mangle)]
pub extern "C" fn failingName(index: usize) -> *const c_char {
    STATE.lock().unwrap().calls.get(index).map_or(ptr::null(), |it| it.name.as_ptr())
}

/// Makes the `nth` call from now of function `index` fail, or with 0 none. Returns what was left of
/// the count before, which is 0 if that call has come.
#[unsafe(no_mangle)]
pub extern "C" fn failingArm(index: usize, nth: u64) -> u64 {
    mem::replace(&mut STATE.lock().unwrap().calls[index].countdown, nth)
}

/// How many posts have been refused at random.
#[unsafe(no_mangle)]
pub extern "C" fn failingRefusals() -> u64 {
    STATE.lock().unwrap().refusals
}
