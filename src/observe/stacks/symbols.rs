//! Names the functions of one binary, and the places in them.

use std::{fmt, sync::Arc};

use rustc_hash::FxHashMap;

use super::{
    debug_files,
    lines::{self, Line},
};
use crate::{
    domain::{records::Pid, text::Text},
    observe::process::{Binary, Symbol, SymbolTable},
};

const LONGEST_NAME: usize = 512;
const MOST_CACHED: usize = 1 << 14;

pub struct Symbols {
    file_name: Text,
    binary: Arc<Binary>,
    /// A process that maps it, in whose file system its debug file may be.
    pid: Pid,
    tables: Vec<SymbolTable>,
    /// Their functions, each with the number of its table, in order of address.
    functions: Vec<(Symbol, usize)>,
    names: FxHashMap<u64, Text>,
    lines: FxHashMap<u64, Vec<Line>>,
}

/// Refuses to grow past `LONGEST_NAME`: a short mangled name can stand for gigabytes.
struct Demangled(String);

impl fmt::Write for Demangled {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.push_str(text);
        if self.0.len() > LONGEST_NAME { Err(fmt::Error) } else { Ok(()) }
    }
}

fn demangle(name: &str) -> Option<String> {
    if !name.starts_with("_Z") {
        return None;
    }
    let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
    let mut demangled = Demangled(String::new());
    cpp_demangle::Symbol::new(name).ok()?.structured_demangle(&mut demangled, &options).ok()?;
    Some(demangled.0)
}

/// A symbol as people write it: demangled, and without its version.
pub(super) fn plain_name(name: &str) -> String {
    demangle(name).unwrap_or_else(|| name.split('@').next().unwrap_or(name).to_owned())
}

impl Symbols {
    pub fn load(file_name: Text, binary: &Arc<Binary>, pid: Pid) -> Self {
        let all_of = |file: Option<Arc<Binary>>| file?.all_symbols().ok();
        let tables = match all_of(debug_files::separate(binary, pid)).or_else(|| binary.all_symbols().ok()) {
            Some(all) => vec![all],
            None => binary.exports().into_iter().chain(all_of(debug_files::mini(binary))).collect(),
        };
        let symbols = tables
            .iter()
            .enumerate()
            .flat_map(|(number, table)| table.defined().map(move |symbol| (symbol, number)));
        let mut functions =
            Vec::from_iter(symbols.filter(|(symbol, _)| symbol.is_function && !symbol.extent.is_empty()));
        functions.sort_by_key(|(function, _)| function.extent.start);
        Self {
            file_name,
            binary: binary.clone(),
            pid,
            tables,
            functions,
            names: FxHashMap::default(),
            lines: FxHashMap::default(),
        }
    }

    /// The functions that hold `address`. One function may have several names.
    fn aliases(&self, address: u64) -> impl Iterator<Item = &(Symbol, usize)> {
        let up_to = self.functions.partition_point(|(function, _)| function.extent.start <= address);
        self.functions[..up_to]
            .iter()
            .rev()
            .take_while(move |(function, _)| function.extent.contains(&address))
    }

    /// The name that people call it by: `malloc`, not `__libc_malloc`.
    fn symbol(&self, address: u64) -> Option<String> {
        let names =
            self.aliases(address).filter_map(|(function, table)| self.tables[*table].name(function.index));
        names.min_by_key(|name| name.len()).map(plain_name)
    }

    fn start_of_function(&self, address: u64) -> u64 {
        let named = self.aliases(address).next().map(|(function, _)| function.extent.clone());
        named.or_else(|| self.binary.function_at(address)).map_or(address, |function| function.start)
    }

    pub fn look_up_lines(&mut self, addresses: &[u64]) {
        let Some(file) = debug_files::with_lines(&self.binary, self.pid) else { return };
        match lines::look_up(&file, debug_files::common(&file, self.pid).as_deref(), addresses) {
            Ok(lines) => {
                self.lines.extend(addresses.iter().copied().zip(lines).filter(|(_, lines)| !lines.is_empty()))
            }
            Err(error) => log::warn!("the debug information of {} is left out: {error:#}", self.file_name),
        }
    }

    /// The function at `address` with the place in it, after those that were inlined there.
    pub fn places(&mut self, address: u64) -> Vec<(Text, Text)> {
        let (name, offset) =
            (self.name(address), Text::from(format!("+{:#x}", address - self.start_of_function(address))));
        let Some(lines) = self.lines.get(&address) else { return vec![(name, offset)] };
        let or = |text: &Option<Text>, otherwise: &Text| text.as_ref().unwrap_or(otherwise).clone();
        lines.iter().map(|line| (or(&line.function, &name), or(&line.place, &offset))).collect()
    }

    /// A static function of a stripped binary is called by its address, never by its neighbour's name.
    pub fn name(&mut self, address: u64) -> Text {
        if let Some(name) = self.names.get(&address) {
            return name.clone();
        }
        let by_address = || format!("{}+{:#x}", self.file_name, self.start_of_function(address));
        let name = Text::from(self.symbol(address).unwrap_or_else(by_address));
        if self.names.len() >= MOST_CACHED {
            self.names.clear();
        }
        self.names.insert(address, name.clone());
        name
    }
}
