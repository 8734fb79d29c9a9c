//! Captured graphs, their executables, and the user objects that they own.

use std::collections::HashMap;
use std::ffi::{c_uint, c_void};
use std::sync::Arc;

use cudarc::driver::sys::CUgraphNodeType;
use streampool_rig_kit::UserObject;

use super::state::*;
use super::streams::stream;
use super::worker;

const NO_DESTRUCTOR_SYNC: c_uint = 1;
const MOVE: c_uint = 1;

pub struct Graph {
    pub work: streampool_sim::Graph,
    pub nodes: Vec<CUgraphNodeType>,
}

#[derive(Default)]
pub struct Graphs {
    graphs: HashMap<usize, Arc<Graph>>,
    executables: HashMap<usize, Arc<Graph>>,
    /// Each with its count of references.
    objects: HashMap<usize, (UserObject, c_uint)>,
    /// The references that each graph has.
    owned: HashMap<usize, Vec<(usize, c_uint)>>,
}

/// A graph has the same handle during its capture and after it.
pub fn handle(capture: u64) -> usize {
    !(capture as usize)
}

impl Graphs {
    pub fn add(&mut self, capture: u64, graph: Graph) -> usize {
        self.graphs.insert(handle(capture), Arc::new(graph));
        handle(capture)
    }

    fn release(&mut self, object: usize, count: c_uint) -> Outcome {
        let found = self.objects.get_mut(&object).filter(|(_, has)| *has >= count);
        let (_, left) = found.ok_or(Failure::Finding("the object has no such references"))?;
        *left -= count;
        if *left == 0 {
            let (object, _) = self.objects.remove(&object).expect("it was just found");
            worker::soon(|| object.destroy());
        }
        Ok(())
    }
}

/// Called once a capture's graph and executables are destroyed, and its last launch has finished.
pub fn gone(capture: u64) {
    worker::soon(move || {
        let graphs = &mut tables().graphs;
        for (object, count) in graphs.owned.remove(&handle(capture)).unwrap_or_default() {
            graphs.release(object, count).expect("the graph had these references");
        }
    });
}

fn found<T>(graph: Option<T>) -> Outcome<T> {
    graph.ok_or(Failure::Finding("no such graph"))
}

api! {
    // A node's handle is the address of its type.
    fn cuGraphGetNodes(graph: usize, nodes: *mut *const CUgraphNodeType, count: *mut usize) {
        let graph = found(tables().graphs.graphs.get(&graph).cloned())?;
        if !nodes.is_null() {
            for index in 0..*count {
                *nodes.add(index) = graph.nodes.get(index).map_or(std::ptr::null(), |node| node);
            }
        }
        *count = graph.nodes.len().min(if nodes.is_null() { usize::MAX } else { *count });
    }

    fn cuGraphNodeGetType(node: *const CUgraphNodeType, kind: *mut CUgraphNodeType) {
        *kind = *node
    }

    fn cuGraphInstantiateWithFlags(executable: *mut usize, graph: usize, flags: u64) {
        require(flags == 0, "the rig knows no flags")?;
        let mut tables = tables();
        let graph = found(tables.graphs.graphs.get(&graph).cloned())?;
        *executable = tables.new_handle();
        tables.graphs.executables.insert(*executable, graph);
    }

    fn cuGraphDestroy(graph: usize) {
        found(tables().graphs.graphs.remove(&graph))?;
    }

    fn cuGraphExecDestroy(executable: usize) {
        found(tables().graphs.executables.remove(&executable))?;
    }

    fn cuGraphLaunch(executable: usize, on: usize) {
        let graph = found(tables().graphs.executables.get(&executable).cloned())?;
        let stream = stream(on)?;
        stream.forbid_capturing()?;
        stream.admit_work()?;
        graph.work.replay((stream.device(), stream.raw));
    }

    fn cuUserObjectCreate(
        object: *mut usize,
        data: usize,
        destroy: unsafe extern "C" fn(*mut c_void),
        references: c_uint,
        flags: c_uint,
    ) {
        require(references > 0 && flags == NO_DESTRUCTOR_SYNC, "bad count or flags")?;
        let mut tables = tables();
        *object = tables.new_handle();
        tables.graphs.objects.insert(*object, (UserObject::new(data, destroy), references));
    }

    fn cuUserObjectRelease(object: usize, count: c_uint) {
        tables().graphs.release(object, count)?
    }

    fn cuGraphRetainUserObject(graph: usize, object: usize, count: c_uint, flags: c_uint) {
        require(count > 0 && flags <= MOVE, "bad count or flags")?;
        let Tables { graphs, captures, .. } = &mut *tables();
        let capturing = captures.keys().any(|&capture| handle(capture) == graph);
        require(capturing || graphs.graphs.contains_key(&graph), "no such graph")?;
        let (_, has) = graphs.objects.get_mut(&object).ok_or(Failure::Finding("no such object"))?;
        *has += if flags == MOVE { 0 } else { count };
        graphs.owned.entry(graph).or_default().push((object, count));
    }
}
