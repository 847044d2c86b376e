/* Evidence of agents that nobody registered. It refuses nothing. */
#include "operation.h"

/* Called for every open by a process that has no tag. */
INLINE void notice_open(const struct file *file)
{
}
