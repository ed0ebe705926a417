#!/bin/sh
# Makes water.tpr, a box of water for GROMACS, in the current directory.
set -e
gmx -quiet -nobackup solvate -cs spc216 -box 2.5 -o water.gro
printf '#include "oplsaa.ff/%s.itp"\n' forcefield spc >water.top
printf '[ system ]\nwater\n[ molecules ]\nSOL %s\n' "$(grep -c OW water.gro)" >>water.top
printf '%s\n' integrator=md dt=0.001 coulombtype=PME rcoulomb=0.9 rvdw=0.9 nstlog=0 nstenergy=0 >water.mdp
gmx -quiet -nobackup grompp -f water.mdp -c water.gro -p water.top -o water.tpr -maxwarn 3
