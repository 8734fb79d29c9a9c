// A contender's process. Its arguments are the contender's mode, then the processors to use.
//
// Each line of its input is a case, to run on a fresh allocator:
//
//   ROOM LIMIT MEASURES_MEMORY, then one of
//     pairs BYTES THREADS
//     handover BYTES STREAMS
//     play STREAMS SLOTS SINGLY FILE...
//     pipeline BYTES ITEMS RUNS STALL_NS
//
// It answers each with a line: `ok PEAK_RESERVED SAMPLE...`, `full`, or `cannot REASON`. On a
// failure it says why on standard error, and ends.
#pragma once

#include <unistd.h>

#include <cstdio>
#include <iostream>
#include <iterator>
#include <sstream>

#include "pipeline.hpp"

namespace harness {

template <class C>
Samples run(C& contender, std::istream& words) {
  std::string name;
  size_t first, second, third = 0, fourth = 0;
  words >> name >> first >> second;
  if (name == "pairs") return pairs(contender, first, second);
  if (name == "handover") return handover(contender, first, second);
  words >> third;
  if (name == "play") {
    return play(contender, first, second, {std::istream_iterator<std::string>(words), {}}, third);
  }
  words >> fourth;
  if (name == "pipeline") return pipeline(contender, first, second, third, fourth);
  throw std::runtime_error("there is no case called " + name);
}

template <class C>
std::string answer(const char* mode, const std::string& line) try {
  std::istringstream words(line);
  Setup setup{mode};
  words >> setup.room >> setup.limit >> setup.measures_memory;
  C contender(setup);
  const auto samples = run(contender, words);
  contender.synchronize();
  auto text = "ok " + std::to_string(setup.measures_memory ? contender.peak_reserved() : 0);
  for (const auto sample : samples) text += ' ' + std::to_string(sample);
  return text;
} catch (const std::bad_alloc&) {
  return "full";
} catch (const Cannot& reason) {
  return std::string("cannot ") + reason.what();
}

template <class C>
int serve(int count, char** arguments) try {
  // A case that hangs ends its process, not the whole run.
  constexpr unsigned patience_s = 120;
  // Libraries log to standard output, so the answers get a descriptor of their own.
  FILE* const answers = fdopen(dup(STDOUT_FILENO), "w");
  dup2(STDERR_FILENO, STDOUT_FILENO);
  for (int at = 2; at < count; at++) cpus.push_back(std::stoi(arguments[at]));

  // What a driver or a library does only once is no part of any case.
  device::enter();
  {
    C contender(Setup{arguments[1], 64 << 20});
    const auto queue = contender.queue(device::stream(0));
    contender.free(queue, {contender.alloc(queue, 256), 256, queue});
    contender.synchronize();
  }
  std::string line, text = "ok 0";
  const auto send = [&] { return fprintf(answers, "%s\n", text.c_str()) > 0 && !fflush(answers); };
  while (send() && getline(std::cin, line)) {
    alarm(patience_s);
    text = answer<C>(arguments[1], line);
    alarm(0);
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << std::endl;
  return 1;
}

}  // namespace harness
