//! `weft env` and `weft run`: the variables that put a job on Weft.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Result, bail};
use clap::ValueHint;
use weft_settings::PUBLISHED_MARKER;
use weft_topology::Host;
use weft_tuner::faults::{FORGETS_GIN, FORGETS_PLUGIN};

use crate::locate::{self, INSTALLED_NAME, SHORT_NAME, is_same_file};
use crate::selection::{DEFAULT_GIN, LIBRARY_PATH, NET, NET_NAME, NET_PLUGIN, REF_COUNT};
use crate::selection::{Environment, MAX_NAME_BYTES, Release, names_weft, search};

#[derive(clap::Args)]
pub struct Options {
    /// The plugin to select [default: the one installed with this program]
    #[arg(long, value_name = "PATH")]
    plugin: Option<PathBuf>,
    /// Replace the variables that select a network, a tuner or GIN, such as those that a container
    /// image has set
    #[arg(long = "override")]
    overrides: bool,
}

#[derive(clap::Args)]
pub struct RunOptions {
    #[command(flatten)]
    options: Options,
    /// The command to run in place of this process, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

type Variables = Vec<(String, OsString)>;

pub fn print(options: &Options) -> Result<()> {
    let mut script = Vec::new();
    for (name, value) in variables(options)? {
        let value = shlex::bytes::try_quote(value.as_bytes())?;
        script.extend([b"export ", name.as_bytes(), b"=", &value, b"\n"].concat());
    }
    crate::output::print(&script)
}

/// Replaces this process with the command. If that cannot be started, returns the exit status that
/// a shell would give.
pub fn run(RunOptions { options, command }: &RunOptions) -> Result<ExitCode> {
    let error = Command::new(&command[0]).args(&command[1..]).envs(variables(options)?).exec();
    eprintln!("weft: cannot run {}: {error}", command[0].display());
    Ok(ExitCode::from(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }))
}

fn variables(options: &Options) -> Result<Variables> {
    let plugin = locate::plugin(options.plugin.as_deref())?;
    // A variable in the environment overrides NCCL's files. So a value in any file that some
    // release of NCCL reads counts as the user's, and must not be overridden either.
    let mut environment = Environment::read(Release::NEWEST);
    if let Some(file) = environment.file_of_older_releases() {
        environment.add_file(&file, false, Release::NEWEST);
    }

    let mut displaced = Vec::new();
    if options.overrides {
        displaced.extend(environment.companions());
        [NET_PLUGIN, NET, REF_COUNT].iter().chain(&displaced).for_each(|it| environment.remove(it));
    }

    let mut variables = select(&plugin, &environment)?;
    let is_selected = variables.iter().any(|(name, _)| name == NET_PLUGIN);
    // NCCL reads these before it loads the plugin. Its release is not known yet, so they are always
    // set.
    let for_nccl = FORGETS_PLUGIN.variables(None).into_iter().flatten();
    for (name, ours) in [(NET, NET_NAME)].into_iter().chain(for_nccl) {
        if environment.filled(name).is_none_or(|value| value == ours) {
            variables.push((name.into(), ours.into()));
        }
    }
    if !environment.filled(NET).is_none_or(names_weft) {
        let setting = environment.describe(NET);
        eprintln!("weft: {setting} stands, so NCCL will not use Weft; --override replaces it");
    }
    variables.extend(defaults(&environment, is_selected.then_some(&plugin)));
    // Unsetting a displaced variable would not be enough, since one of NCCL's files may set it.
    let by_name = variables.iter().any(|(name, value)| name == NET_PLUGIN && value == SHORT_NAME);
    let library = if by_name { INSTALLED_NAME.as_ref() } else { plugin.as_os_str() };
    displaced.retain(|name| variables.iter().all(|(set, _)| set != name));
    variables.extend(displaced.into_iter().map(|name| (name.into(), library.into())));
    Ok(variables)
}

/// Gives the variables that lead NCCL to `plugin`. A value that the user has set is kept.
fn select(plugin: &Path, environment: &Environment) -> Result<Variables> {
    let has_its_name = plugin.file_name() == Some(INSTALLED_NAME.as_ref());
    let folder = plugin.parent().filter(|folder| has_its_name && search::can_list(folder));
    let first_copy = search::copies(INSTALLED_NAME.as_ref()).into_iter().next();
    let is_found = first_copy.is_some_and(|first| is_same_file(&first, plugin));
    let path = plugin.as_os_str();
    let fits = path.len() <= MAX_NAME_BYTES && !path.as_bytes().iter().any(|c| b",$".contains(c));

    // Every release of NCCL takes the short name, but that needs the plugin's folder first in
    // LD_LIBRARY_PATH. With a shared folder such as /usr/local/lib, the job would then load
    // different copies of its other libraries too, so the full path is better there.
    let ours = match folder {
        _ if is_found => Some(SHORT_NAME.as_ref()),
        Some(folder) if !fits || holds_only_plugins(folder) => Some(SHORT_NAME.as_ref()),
        _ => fits.then_some(path),
    };
    let Some(value) = environment.filled(NET_PLUGIN).or(ours) else {
        bail!(
            "NCCL cannot be led to {}: {NET_PLUGIN} takes no `,` or `$` and at most \
             {MAX_NAME_BYTES} bytes, and {LIBRARY_PATH} no `:`, `;` or `$`. Move it",
            plugin.display()
        );
    };

    let mut variables = Variables::new();
    let entries = Release::NEWEST.library_names("net", Some(value));
    let names = || entries.iter().flatten();
    let by_name = names().any(|name| name == INSTALLED_NAME);
    let listed = search::library_path();
    if let Some(folder) = folder.filter(|_| by_name) {
        let before = environment.filled(LIBRARY_PATH);
        if !is_found {
            let parts: Vec<_> = [folder.as_os_str()].into_iter().chain(before).collect();
            variables.push((LIBRARY_PATH.into(), parts.join(":".as_ref())));
        } else if listed.iter().any(|listed| is_same_file(listed, folder)) {
            variables.extend(before.map(|before| (LIBRARY_PATH.into(), before.into())));
        }
    }
    let leads_here = |name: &OsString| match name.as_bytes().contains(&b'/') {
        true => is_same_file(name.as_ref(), plugin),
        false => search::copies(name).first().is_some_and(|first| is_same_file(first, plugin)),
    };
    if Some(value) == ours {
        variables.push((NET_PLUGIN.into(), value.into()));
    } else if !(by_name && folder.is_some() || names().any(leads_here)) {
        let (setting, plugin) = (environment.describe(NET_PLUGIN), plugin.display());
        eprintln!("weft: {setting} stands, and does not name {plugin}; --override replaces it");
    }
    Ok(variables)
}

fn holds_only_plugins(folder: &Path) -> bool {
    let is_other_library = |name: &str| name.contains(".so") && !name.starts_with("libnccl-");
    let has_other =
        |entry: std::fs::DirEntry| is_other_library(&entry.file_name().to_string_lossy());
    folder.read_dir().is_ok_and(|entries| !entries.flatten().any(has_other))
}

/// Gives the defaults that the plugin would publish, with the marker that lists them as Weft's. The
/// marker lets the plugin replace them on a host of another type, or under an NCCL that does not
/// need them.
fn defaults(environment: &Environment, selected: Option<&PathBuf>) -> Variables {
    let settings = environment.settings().settings;
    let host = Host::scan(&settings.sysfs_root);
    let applies = !host.efa_devices().is_empty() || host.platform().nvlink_spans_hosts;
    let platform = if applies { host.platform().nccl_defaults } else { &[] };
    let keeps_gin = !settings.disable_guard.contains(&FORGETS_GIN.name)
        && search::copies(DEFAULT_GIN.as_ref()).is_empty();
    let for_gin = FORGETS_GIN.variables(selected.filter(|_| keeps_gin).and_then(|it| it.to_str()));
    let ours = platform.iter().copied().chain(for_gin.into_iter().flatten());
    let ours: Vec<_> = ours.filter(|(name, _)| environment.users(name).is_none()).collect();
    if ours.is_empty() {
        return Variables::new();
    }
    let mut marked = environment.published();
    marked.extend(ours.iter().copied());
    let marker: Vec<_> = marked.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let ours = ours.iter().map(|&(name, value)| (name.into(), value.into()));
    ours.chain([(PUBLISHED_MARKER.into(), marker.join(" ").into())]).collect()
}
