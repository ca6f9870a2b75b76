// Top-k within the kernel that runs rounds.
#pragma once

#include "cuda/common/round_state.cuh"
#include "cuda/common/shortlist_choice.cuh"

namespace foveal::cuda {

template <bool kShortlists>
inline constexpr int kLeastCrewBytes = sizeof(ChoiceMemory) + (kShortlists ? ShortlistChoice::kLeastPoolBytes
                                                                           : ChoiceMemory::kLeastPoolBytes);

/// Chooses for the rows of the block's task. A row is mostly waiting, so the block parts into as many crews
/// as there are rows for. Out of line, it doesn't compete with the scorer for registers.
template <bool kShortlists>
FOVEAL_RARE_DEVICE void choose_share(const Rounds& rounds, const RoundState& state,
                                     const IndexSchedule& schedule, SharedAddress lent, int lent_bytes) {
  const ScoreJob& job = state.job();
  const int blocks = static_cast<int>(gridDim.x);
  int crew_bits = 0;
  while (blocks << crew_bits < job.tokens.size() && blockDim.x >> (crew_bits + 1) >= kWarpgroupSize &&
         lent_bytes >> (crew_bits + 1) >= kLeastCrewBytes<kShortlists>)
    ++crew_bits;
  const int bytes = lent_bytes >> crew_bits;
  const int warps = static_cast<int>(blockDim.x / kWarpSize) >> crew_bits;
  const int warp = warp_index();
  const int index = warp / warps;
  const Crew crew{warp - index * warps, warps, 1 + index};
  auto& memory = *static_cast<ChoiceMemory*>(__cvta_shared_to_generic(lent + index * bytes));
  for (int row = index * blocks + static_cast<int>(state.share()); row < job.tokens.size();
       row += blocks << crew_bits) {
    const RowRecord record = schedule.record(job, row);
    const core::Range seen{warp_uniform(record.keys.begin), warp_uniform(record.keys.end)};
    const RowOutput output{rounds.selection, rounds.slots, job.tokens.begin + row, record.origin};
    if (seen.size() <= rounds.selection.count) {
      output.write_all(crew, seen);
      continue;
    }
    if constexpr (kShortlists) {
      const ShortlistSize size = job.shortlist_sizes[row];
      const bool is_chosen = ShortlistChoice(*ptx::opaque(&schedule.shortlist(job, row)), crew, memory)
                                 .run({warp_uniform(size.entries), warp_uniform(size.blanks)}, seen, output);
      if (!is_chosen && crew.thread() == 0) RoundState::fail_shortlist(rounds.first_job, output.row);
    } else {
      const float* const scores = ptx::opaque(schedule.scores(job, row));
      LoneBlock team;
      RowChoice<Strip, true, LoneBlock>(
          {reinterpret_cast<const uint8_t*>(scores), DType::kFloat32, seen},
          rounds.marks + (scores - static_cast<float*>(job.scores.data)) / int{kWordColumns}, crew, team,
          memory, bytes - sizeof(ChoiceMemory))
          .run(output);
      crew.sync();
    }
  }
}

}  // namespace foveal::cuda
