export PADDLE_TRAINERS_NUM=2
PADDLE_TRAINER_ID=1 python model.py &
PADDLE_TRAINER_ID=0 python model.py
wait
