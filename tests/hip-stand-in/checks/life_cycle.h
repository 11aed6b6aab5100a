// A communicator's whole life, with every kind of HIP call that the library makes.
#pragma once

#include "app.h"

// Throws the first Failure, having released all that the application holds.
void run_life_cycle(int ranks, const std::vector<int>& own, Ids& ids);
