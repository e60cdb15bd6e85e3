//! Names the functions of one binary.

use std::{ops::Range, path::PathBuf, sync::Arc};

use object::{Object, ObjectSymbol, ObjectSymbolTable, SymbolIndex, SymbolKind};
use rustc_hash::FxHashMap;

use crate::{
    process::{Binary, proc_path},
    recording::Pid,
    text::Text,
};

struct Function {
    extent: Range<u64>,
    index: SymbolIndex,
}

pub struct Symbols {
    file_name: Text,
    /// The binary itself, or its debug file.
    source: Arc<Binary>,
    is_stripped: bool,
    /// By address.
    functions: Vec<Function>,
    binary: Arc<Binary>,
    names: FxHashMap<u64, Text>,
}

/// Debug files are filed by build id, in the cluster's own file system or in ours.
fn debug_file(binary: &Binary, pid: Pid) -> Option<Arc<Binary>> {
    let id: String = binary.elf().build_id().ok()??.iter().map(|byte| format!("{byte:02x}")).collect();
    let path = format!("usr/lib/debug/.build-id/{}/{}.debug", id.get(..2)?, &id[2..]);
    let places = [proc_path(pid, "root"), PathBuf::from("/")].map(|root| root.join(&path));
    places.iter().filter(|path| path.is_file()).find_map(|path| Binary::open(path).ok())
}

impl Symbols {
    pub fn load(file_name: Text, binary: &Arc<Binary>, pid: Pid) -> Self {
        let source = debug_file(binary, pid).unwrap_or_else(|| binary.clone());
        let elf = source.elf();
        let is_stripped = elf.symbols().next().is_none();
        let mut functions: Vec<Function> = if is_stripped { elf.dynamic_symbols() } else { elf.symbols() }
            .filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.is_definition() && symbol.size() > 0)
            .map(|symbol| Function {
                extent: symbol.address()..symbol.address().saturating_add(symbol.size()),
                index: symbol.index(),
            })
            .collect();
        functions.sort_by_key(|function| function.extent.start);
        Self {
            file_name,
            is_stripped,
            functions,
            binary: binary.clone(),
            names: FxHashMap::default(),
            source,
        }
    }

    /// Of the names that one function has, the one that people call it by: `malloc`, not `__libc_malloc`.
    fn symbol(&self, address: u64) -> Option<String> {
        let up_to = self.functions.partition_point(|function| function.extent.start <= address);
        let aliases =
            self.functions[..up_to].iter().rev().take_while(|function| function.extent.contains(&address));
        let elf = self.source.elf();
        let table = if self.is_stripped { elf.dynamic_symbol_table() } else { elf.symbol_table() }?;
        let names = aliases.filter_map(|function| table.symbol_by_index(function.index).ok()?.name().ok());
        let name = names.min_by_key(|name| name.len())?;
        let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
        let mangled = name.starts_with("_Z").then(|| cpp_demangle::Symbol::new(name).ok()).flatten();
        let demangled = mangled.and_then(|symbol| symbol.demangle_with_options(&options).ok());
        Some(demangled.unwrap_or_else(|| name.split('@').next().unwrap_or(name).to_owned()))
    }

    /// A static function of a stripped binary is called by its address, never by its neighbour's name.
    pub fn name(&mut self, address: u64) -> Text {
        if let Some(name) = self.names.get(&address) {
            return name.clone();
        }
        let start = self.binary.function_at(address).map_or(address, |function| function.start);
        let unnamed = || format!("{}+{start:#x}", self.file_name);
        let name = Text::from(self.symbol(address).unwrap_or_else(unnamed));
        self.names.insert(address, name.clone());
        name
    }
}
