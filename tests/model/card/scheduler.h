// Runs a cluster's threads as fibres, in a seeded order.
#pragma once

#include <optional>
#include <string>

#include "card/machine.h"

namespace foveal::model {

/// Readies a thread to run the kernel from its start.
void start_fibre(Thread& thread);

/// Runs the cluster for a while, or to its end. Returns the report of a fault or a deadlock.
std::optional<std::string> run_slice(Cluster& cluster);

/// Ends the launch, from any thread. The others are dropped where they are.
[[noreturn]] void abandon_launch(std::string report);

/// Stops this thread until `wake`.
void sleep_until_woken();
void wake(Thread& thread);

/// A point at which another warp may take over, and asynchronous work may land.
void switch_warps();

/// Tells the watch for endless polling that something has happened.
void note_progress();

/// Returns once `lanes` have all reached `collective`, and it has run on their `operands`.
void converge(uint32_t lanes, const Collective& collective, void* operands = nullptr);

}  // namespace foveal::model
