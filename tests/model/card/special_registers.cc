#include "card/machine.h"

namespace foveal::model {

uint3 thread_index() { return this_thread().index; }
uint3 block_index() { return this_block().index; }
dim3 block_size() { return running::launch->block; }
dim3 grid_size() { return running::launch->grid; }
unsigned rank_in_cluster() { return this_block().rank; }
unsigned cluster_size() { return this_cluster().blocks.size(); }
int architecture() { return kCards[running::launch->device].architecture; }

}  // namespace foveal::model
