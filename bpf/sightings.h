/* What discovery's programs and the daemon share. */
#pragma once
